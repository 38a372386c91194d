"""What both routes need of the ComfyUI around them: its queue, its folders and its memory."""
