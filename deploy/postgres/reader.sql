-- Run once, on a new database. Meter grants this role its views when it creates them.
\getenv password METER_READ_PASSWORD
CREATE ROLE meter_read LOGIN PASSWORD :'password';
ALTER ROLE meter_read SET statement_timeout = '60s';
