"""What users call. Each module puts the layers below it together."""
