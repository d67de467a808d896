"""The one settings model. The CRD schema, the config file and `ROLLBACKD_*` all come from it."""
