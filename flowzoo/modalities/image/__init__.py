"""Images, with their labels, captions and latents."""
