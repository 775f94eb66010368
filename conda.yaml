name: nanochat-on-spot
channels:
  - conda-forge
dependencies:
  - python=3.11
  - pip
  - pip:
      - torch==2.13.0
      - mlflow==3.18.2
      - apprise==2.4.0
      - boto3==1.45.8
      - datasets==5.2.0
      - fastapi==0.168.4
      - huggingface_hub==2.8.0
      - matplotlib==3.11.2
      - numpy==2.4.6
      - psutil==7.2.2
      - pyarrow==26.0.1
      - PyYAML==6.0.5
      - requests==2.34.2
      - rich==15.0.0
      - rustbpe==0.1.0
      - safetensors==0.8.0
      - scipy==1.17.1
      - tiktoken==0.14.0
      - transformers==5.27.1
      - uvicorn==0.58.0
