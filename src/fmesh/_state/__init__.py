"""Live trees to outlines and back. Nothing here touches a file."""
