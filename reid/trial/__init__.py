"""A trial's settings, id and files, and the tasks that train and evaluate it."""
