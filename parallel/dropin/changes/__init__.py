"""What has changed since, and how it is put back. ComfyUI's process and the workers both ask."""
