"""Plans, works on and finishes runs. It knows nothing of Dagster."""
