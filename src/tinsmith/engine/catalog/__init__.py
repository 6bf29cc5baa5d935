"""What users keep and look up: checkpoints, runs and their curves, uploads and exports."""
