"""Images, videos, image/mask folders and generated scenes."""
