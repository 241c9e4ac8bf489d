"""How clients reach the gateway: Streamable HTTP and stdio."""
