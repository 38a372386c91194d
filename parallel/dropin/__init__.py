"""How ComfyUI's live model gets to the workers, and how what a forward has changed gets back."""
