"""Hugging Face models of images, texts and audio, given by their name or their folder."""
