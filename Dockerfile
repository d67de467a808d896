# One image for the sidecar (`rollbackd sidecar`) and the operator (`rollbackd operator`).
FROM docker.io/library/python:3.11-slim

ENV PATH=/opt/rollbackd/bin:$PATH PYTHONUNBUFFERED=1
WORKDIR /src

# A sidecar's start is part of every recovery, and its root is read-only, so all bytecode is compiled here.
# That includes the standard library's, which the base image leaves out.
COPY pyproject.toml constraints.txt ./
RUN python -m venv /opt/rollbackd \
    && python -c "import tomllib; print(*tomllib.load(open('pyproject.toml', 'rb'))['project']['dependencies'], sep='\n')" >requirements.txt \
    && pip install --quiet --no-cache-dir --no-compile --constraint constraints.txt --requirement requirements.txt \
    && python -m compileall -q -j 0 -x '/(tests?|pip|setuptools)/' /opt/rollbackd/lib "$(python -c 'import os; print(os.path.dirname(os.__file__))')"

COPY README.md LICENSE ./
COPY sidecar sidecar
COPY operator operator
RUN pip install --quiet --no-cache-dir --no-deps .

WORKDIR /
USER 65532:65532
ENTRYPOINT ["rollbackd"]
