"""Tables on disk, in a form that does not depend on the sharding plan."""
