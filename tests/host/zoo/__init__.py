"""A small version of every class in `comfy.supported_models`, with a job for each."""

from . import others, pictures, unets, videos

CASES = pictures.CASES | videos.CASES | others.CASES | unets.CASES
UNBUILT = pictures.UNBUILT | videos.UNBUILT | others.UNBUILT | unets.UNBUILT
