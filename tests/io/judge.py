"""The reference safetensors package, on raw bytes. Tensors come and go as JSON: {name: [dtype, shape, hex]}."""
import ctypes, json, sys
import safetensors

command, path = sys.argv[1:]
if command == "read":
    with open(path, "rb") as file:
        tensors = safetensors.deserialize(file.read())
    with safetensors.safe_open(path, "numpy") as file:
        metadata = file.metadata()
    print(json.dumps([{name: [t["dtype"], t["shape"], t["data"].hex()] for name, t in tensors}, metadata]))
else:
    tensors, metadata = json.load(sys.stdin)
    data = {name: bytes.fromhex(text) for name, (_, _, text) in tensors.items()}
    memory = {name: ctypes.create_string_buffer(each, len(each) + 1) for name, each in data.items()}
    specs = {
        name: safetensors.TensorSpec(
            dtype=dtype, shape=shape, data_ptr=ctypes.addressof(memory[name]), data_len=len(data[name])
        )
        for name, (dtype, shape, _) in tensors.items()
    }
    safetensors.serialize_file(specs, path, metadata)
