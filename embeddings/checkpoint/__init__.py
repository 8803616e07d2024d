"""Tables on disk, in a form that knows no sharding plan."""
