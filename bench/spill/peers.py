"""The same layers under PyTorch, with as much GPU memory. Reads their noise from standard input.
Prints each pass's milliseconds as JSON."""
import json, statistics, sys, time
import accelerate, torch

SHAPE = json.loads(sys.argv[1])
LAYERS, WIDTH = SHAPE["LAYERS"], SHAPE["WIDTH"]
torch.set_grad_enabled(False)
noise = torch.frombuffer(bytearray(sys.stdin.buffer.read()), dtype=torch.bfloat16).cuda().repeat(129)


def weights(layer):
    return noise[SHAPE["LAYER_STEP"] * layer :][: WIDTH * WIDTH].view(WIDTH, WIDTH)


def median_ms(run, warm_up, passes):
    times = []
    for _ in range(warm_up + passes):
        start = time.perf_counter()
        run()
        torch.cuda.synchronize()
        times.append(1000 * (time.perf_counter() - start))
    return statistics.median(times[warm_up:])


def streamed_layers(ratio, batch, slots):
    """Those that do not fit beside two activations and the slots, spread evenly so that copies overlap work."""
    count = LAYERS - (int(LAYERS / ratio - 2 * batch / WIDTH) - slots)
    return [layer * LAYERS // count for layer in range(count)]


pinned = []


def careful_loop(ratio, x):
    """Streams layers through two slots on a second stream, each as soon as its slot is free."""
    streamed = streamed_layers(ratio, len(x), 2)
    while len(pinned) < len(streamed):
        pinned.append(torch.empty(WIDTH, WIDTH, dtype=torch.bfloat16, pin_memory=True))
    for host, layer in zip(pinned, streamed):
        host.copy_(weights(layer))
    resident = {layer: weights(layer).clone() for layer in range(LAYERS) if layer not in streamed}
    slots = [torch.empty_like(weights(0)) for _ in range(2)]
    arrived = [torch.cuda.Event() for _ in slots]
    main, side = torch.cuda.current_stream(), torch.cuda.Stream()

    def fetch(turn):
        side.wait_stream(main)
        with torch.cuda.stream(side):
            slots[turn % 2].copy_(pinned[turn % len(streamed)], non_blocking=True)
            arrived[turn % 2].record()

    def run():
        nonlocal turn
        y = x
        for layer in range(LAYERS):
            if layer in resident:
                y = y @ resident[layer].T
                continue
            main.wait_event(arrived[turn % 2])
            y = y @ slots[turn % 2].T
            fetch(turn + 2)
            turn += 1

    turn = 0
    fetch(0)
    fetch(1)
    return median_ms(run, 2, 3)


pageable = [weights(layer).cpu() for layer in range(8)]


def offload(ratio, x):
    streamed = streamed_layers(ratio, len(x), 1)
    model = torch.nn.Sequential(*(torch.nn.Linear(WIDTH, WIDTH, False, "meta", torch.bfloat16) for _ in range(LAYERS)))
    for layer, module in enumerate(model):
        module.weight = torch.nn.Parameter(pageable[layer % 8] if layer in streamed else weights(layer).clone())
    model = accelerate.dispatch_model(model, {str(layer): "cpu" if layer in streamed else 0 for layer in range(LAYERS)})
    return median_ms(lambda: model(x), 1, 1)


results = {}
for ratio in SHAPE["RATIOS"]:
    for batch in SHAPE["BATCHES"]:
        x = noise[: batch * WIDTH].view(batch, WIDTH).clone()
        for name, peer in ("loop", careful_loop), ("accelerate", offload):
            results[f"{name} {ratio} {batch}"] = peer(ratio, x)
print(json.dumps(results))
