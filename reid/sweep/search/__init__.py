"""Hyperparameter search: Optuna proposes settings, and asynchronous successive halving promotes them."""
