"""Device selection, numeric precision, and the base class of tasks."""
