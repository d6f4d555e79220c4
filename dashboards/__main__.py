from pathlib import Path

from dashboards import files

for name, text in files().items():
    Path(__file__).with_name(name).write_text(text)
