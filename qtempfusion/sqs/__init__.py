"""SQS: pre-training the camera encoder by rendering Gaussian queries into every camera."""
