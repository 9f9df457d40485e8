"""The nuScenes detection score and the occupancy scores, for any set of samples."""
