"""The gRPC front end. It is imported only when the gRPC port is on."""
