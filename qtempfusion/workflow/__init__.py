"""The steps that users run: calibrate, qat, export, infer and eval."""
