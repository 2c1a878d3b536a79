"""Datasets whose labels are polygons or run lengths: COCO JSON and YOLO text."""
