"""Reading once: where several ranks want the same stored bytes, one reads them and sends them on."""
