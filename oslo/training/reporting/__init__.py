"""What a run shows: logs, monitors, evaluation and answers to prompts."""
