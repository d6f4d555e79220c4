FROM python:3.14-slim-trixie AS build
WORKDIR /src
COPY pyproject.toml constraints.txt README.md ./
COPY meter meter
COPY migrations migrations
RUN python -m venv /opt/meter && /opt/meter/bin/pip install --no-cache-dir -c constraints.txt '.[otel]'

FROM python:3.14-slim-trixie
RUN useradd --uid 10001 --no-create-home meter && install -d -o meter -g meter -m 700 /var/lib/meter
COPY --from=build /opt/meter /opt/meter
ENV PATH=/opt/meter/bin:$PATH METER_DATA_DIR=/var/lib/meter METER_HOST=0.0.0.0
USER 10001
# The journal holds calls that the ledger has not taken yet, so it must outlive the container.
VOLUME /var/lib/meter
EXPOSE 8787 8788
ENTRYPOINT ["meter"]
CMD ["serve"]
