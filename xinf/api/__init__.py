"""The HTTP server. It translates dialects; everything else happens in the cluster."""
