"""MLflow's own application, with landing.js put before its pages' script. It runs as a file: app.py HOST PORT."""

import os
import sys
from pathlib import Path


def main(host: str, port: int) -> None:
    """`mlflow server` takes another application only from an installed package, so this does what it would do."""
    import flask
    import uvicorn
    from mlflow.server import app, constants

    uri, given = os.environ["MLFLOW_BACKEND_STORE_URI"], os.environ.get
    os.environ[constants.BACKEND_STORE_URI_ENV_VAR] = uri
    os.environ[constants.REGISTRY_STORE_URI_ENV_VAR] = given("MLFLOW_REGISTRY_STORE_URI", uri)
    # Runs log straight to the database, so they could not reach artifacts that only this server knows how to store.
    os.environ[constants.ARTIFACT_ROOT_ENV_VAR] = str(Path("mlruns").absolute())
    os.environ[constants.SERVE_ARTIFACTS_ENV_VAR] = given("MLFLOW_SERVE_ARTIFACTS", "true")
    os.environ[constants.ARTIFACTS_DESTINATION_ENV_VAR] = given("MLFLOW_ARTIFACTS_DESTINATION", "./mlartifacts")

    index, script = Path(str(app.static_folder), "index.html").read_text(), '<script defer="defer" src='
    if index.count(script) != 1:
        sys.exit("This MLflow's pages are not those that nanochat knows. Install the version that it pins.")
    app.view_functions["serve"] = lambda: index.replace(script, '<script defer src="landing.js" data-then=')
    app.add_url_rule("/landing.js", "landing", lambda: flask.send_file(Path(__file__).with_name("landing.js")))
    # Its start-up tasks are all for the Assistant and for jobs.
    uvicorn.run("mlflow.server.fastapi_app:app", host=host, port=port, log_level="warning", lifespan="off")


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
