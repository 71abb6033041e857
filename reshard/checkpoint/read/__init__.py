"""From a path to tensors: opening the files, checking the request, and filling the devices."""
