import os

# No test may reach a real account, a metadata address or a telemetry service, whatever the machine's settings.
for variable in [name for name in os.environ if name.startswith(("AWS_", "ROLLBACKD_", "LANGSMITH_", "LANGCHAIN_"))]:
    if not variable.startswith("ROLLBACKD_TEST_"):
        del os.environ[variable]
os.environ.update(
    AWS_EC2_METADATA_DISABLED="true",
    AWS_ACCESS_KEY_ID="test",
    AWS_SECRET_ACCESS_KEY="test-secret",
    AWS_ENDPOINT_URL="http://127.0.0.1:1",
    AWS_CONFIG_FILE=os.devnull,
    AWS_SHARED_CREDENTIALS_FILE=os.devnull,
    LANGSMITH_TRACING="false",
)
