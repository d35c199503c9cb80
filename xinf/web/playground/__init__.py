"""The playground: a Gradio app that calls this server's public API with its visitor's key.

`site.py` and `uploads.py` are imported with the server, and the rest on first use, with Gradio.
"""
