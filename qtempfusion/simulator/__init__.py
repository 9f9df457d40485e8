"""A seeded driving world, written as a nuScenes dataroot."""
