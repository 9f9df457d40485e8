"""Reading nuScenes dataroots and submissions."""
