// Loads Python into this process.
import assert from "node:assert/strict";
import { cString } from "../../ffi/c_string.ts";
import { hostAddress } from "../../ffi/pointer.ts";

const RTLD_NOW_GLOBAL = 0x102;
const ASK = `import json, sys, sysconfig as s
print(json.dumps([f"{s.get_config_var('LIBDIR')}/libpython{s.get_config_var('LDVERSION')}.so.1.0", sys.base_prefix, sys.path]))`;

/** `take` wraps a pointer for any library's from_dlpack, and `give` hands a tensor's out as the result. */
const PRELUDE = `
import ctypes as c, threading
api = c.pythonapi
NAME, USED = b"dltensor_versioned", b"used_dltensor_versioned"
api.PyCapsule_New.restype, api.PyCapsule_New.argtypes = c.py_object, [c.c_void_p, c.c_char_p, c.c_void_p]
api.PyCapsule_GetPointer.restype, api.PyCapsule_GetPointer.argtypes = c.c_void_p, [c.py_object, c.c_char_p]
api.PyCapsule_SetName.argtypes = [c.py_object, c.c_char_p]

class take:
    def __init__(self, pointer): self.pointer = pointer
    def __dlpack__(self, **_): return api.PyCapsule_New(self.pointer, NAME, None)
    def __dlpack_device__(self): return tuple((c.c_int * 2).from_address(self.pointer + 40))

def give(tensor, stream):
    capsule = tensor.__dlpack__(stream=stream, max_version=(1, 0))
    result.value = api.PyCapsule_GetPointer(capsule, NAME)
    api.PyCapsule_SetName(capsule, USED)

def on_another_thread(action):
    thread = threading.Thread(target=action)
    thread.start()
    thread.join()
`;

/** Returns a function that runs code, and gives the `result` that it has set. */
export function embedPython(executable) {
  const { stdout } = new Deno.Command(executable, { args: ["-c", ASK] }).outputSync();
  const [library, home, path] = JSON.parse(new TextDecoder().decode(stdout));
  // Extension modules look for Python's symbols among the global ones.
  const libc = Deno.dlopen("libc.so.6", { dlopen: { parameters: ["buffer", "i32"], result: "pointer" } }).symbols;
  assert.ok(libc.dlopen(cString(library), RTLD_NOW_GLOBAL), library);
  const python = Deno.dlopen(library, {
    Py_InitializeEx: { parameters: ["i32"], result: "void" },
    PyEval_SaveThread: { parameters: [], result: "pointer" },
    PyGILState_Ensure: { parameters: [], result: "i32" },
    PyGILState_Release: { parameters: ["i32"], result: "void" },
    PyRun_SimpleString: { parameters: ["buffer"], result: "i32" },
  }).symbols;
  Deno.env.set("PYTHONHOME", home);
  python.Py_InitializeEx(0);
  python.PyEval_SaveThread();
  Deno.env.delete("PYTHONHOME");
  const result = new BigUint64Array(new ArrayBuffer(8));
  function run(code) {
    const state = python.PyGILState_Ensure();
    const status = python.PyRun_SimpleString(cString(code));
    python.PyGILState_Release(state);
    assert.equal(status, 0, code);
    return result[0];
  }
  run(
    `import sys; sys.path[:] = ${JSON.stringify(path)}${PRELUDE}result = c.c_uint64.from_address(${
      hostAddress(result)
    })`,
  );
  return run;
}
