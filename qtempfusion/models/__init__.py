"""The temporal camera-LiDAR detector, its configuration and its checkpoints."""
