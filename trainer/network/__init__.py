"""Tables, head and loss as the module that TorchRec shards and pipelines."""
