"""What carries requests to the app: uvicorn, with TLS, HTTP/2 and limits that it lacks."""
