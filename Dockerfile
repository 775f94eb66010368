# Never built by us: only its RUN steps have been tried, in a virtual environment.
#   docker build -t nanochat . && docker run --gpus all --ipc host -v nanochat:/data nanochat doctor
ARG BASE=nvcr.io/nvidia/pytorch:26.04-py3
FROM ${BASE}
WORKDIR /app
COPY . .
# The image's torch is built for its CUDA, and against its numpy. Everything else takes our pins.
RUN python -c "import re, tomllib; pins = tomllib.load(open('pyproject.toml', 'rb'))['project']['dependencies']; print(*(pin for pin in pins if not re.match('(torch|numpy)==', pin)), sep='\n')" > pins.txt
RUN python -c "from importlib.metadata import version; print(*(f'{name}=={version(name)}' for name in ('torch', 'numpy')), sep='\n')" > keep.txt
RUN PIP_CONSTRAINT= python -m pip install --quiet --no-cache-dir --requirement pins.txt --constraint keep.txt
RUN python -m pip install --quiet --no-cache-dir --no-deps .
ENV NANOCHAT_HOME=/data MLFLOW_TRACKING_URI=sqlite:////data/mlflow.db
VOLUME /data
WORKDIR /data
ENTRYPOINT ["nanochat"]
