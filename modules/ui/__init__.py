"""The web page: its Gradio layout, its routes and its scripts. Nothing here is a public interface."""
