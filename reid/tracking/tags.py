"""The keys of the MLflow tags that reid reads back."""

# Run tags.
TRIAL = "reid.trial"
CURRENT = "reid.current"
STATE = "reid.state"
PRUNED = "reid.pruned"
FAILURE = "reid.failure"
SUMMARY = "reid.summary"  # Marks the run that holds the sweep's table and report.
VERSION = "reid.version"
OWNER = "reid.workspace"
OWNER_PATH = "reid.workspace_path"
ATTEMPT = "reid.weights"  # The id of the attempt whose weights the run has.
LOGGED_EPOCHS = "reid.epochs"
SNAPSHOT_FINGERPRINT = "reid.shown"
ARTIFACT_FINGERPRINT = "reid.artifacts"

# Experiment tags. The UI hides keys that start with "mlflow.".
EVALUATION_PREFIX = "mlflow.reid.evaluation."
SYNC_FINGERPRINT = "mlflow.reid.synced"
SAVED_VIEW_PREFIX = "mlflow.sharedViewState."
