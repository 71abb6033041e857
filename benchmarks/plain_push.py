"""The push of `examples/push_weights.py` in plain JAX, between equally many devices on each side.

All ways cast before they send, and leave the tied head and the repeating of KV heads to the server.
JAX has no uneven shards, so the last server's heads are padded. What is sent is a global array
over trainers and servers, since `jax.device_put` cannot change the sharding between hosts.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import P, lax

SERVER_DIMS = {"embedding": 0, "o": 2, "down": 2, **dict.fromkeys(["q", "k", "v", "gate", "up"], 1)}
"""The dim that the servers cut, of each stacked matrix. Norms are replicated."""


def cut_on(dim):
    return P() if dim is None else P(*[None] * dim, "x")


def on_each(function, mesh, in_specs, out_specs):
    return jax.jit(
        jax.shard_map(function, mesh=mesh, in_specs=in_specs, out_specs=out_specs, check_vma=False)
    )


class PlainPush:
    """Three ways from `params`, a dict of arrays under FSDP, to the server's form."""

    def __init__(self, params, config, servers):
        self.params, self.config, self.count = params, config, len(servers)
        self.trainers = params["q"].sharding.mesh
        self.servers = jax.sharding.Mesh(servers, ["x"])
        self.everyone = jax.sharding.Mesh([*self.trainers.devices, *servers], ["x"])
        self.trainer_dims = {name: [*x.sharding.spec].index("x") for name, x in params.items()}
        self.server_specs = {name: cut_on(SERVER_DIMS.get(name)) for name in params}

        # Each server gets a run of KV heads, and picks from it the one that each query needs.
        each = -(-config.heads // self.count)
        queries = np.arange(self.count * each).reshape(self.count, each).clip(max=config.heads - 1)
        needed = queries // (config.heads // config.kv_heads)
        self.picks = needed - needed[:, :1]
        self.kv_sent = (needed[:, :1] + np.arange(self.picks.max() + 1)).clip(max=needed.max())
        self.padding = (queries.size - config.heads) * config.head_size

    def by_direct_sends(self):
        """Each trainer sends each server just its piece, by `ppermute`s written for this model."""
        trainer_specs = {name: x.sharding.spec for name, x in self.params.items()}
        depart, send = self._depart(trainer_specs), self._sender(self._scatter)
        arrive = self._arrive(lambda name, x: x)
        return lambda: arrive(send(depart(self.params)))

    def by_jit_then_send(self):
        """XLA reshards among the trainers, and then each sends its block to one server."""
        depart, send = self._depart(self.server_specs), self._sender(lambda _, x: self._forward(x))
        arrive = self._arrive(lambda name, x: x)
        return lambda: arrive(send(depart(self.params)))

    def by_gathering(self):
        """The trainers gather each tensor and send it whole. The servers keep their parts."""
        depart = self._depart(dict.fromkeys(self.params, P()))
        send = self._sender(lambda _, x: self._forward(x))
        arrive = self._arrive(lambda name, x: self._piece(name, x, lax.axis_index("x")))
        return lambda: arrive(send(depart(self.params)))

    def _depart(self, specs):
        """XLA widens bfloat16 in collectives on CPUs, so the bits travel as uint16."""

        def narrowed(name, x):
            x = lax.bitcast_convert_type(x.astype(jnp.bfloat16), jnp.uint16)
            if name in ("k", "v"):
                heads = jnp.split(x, self.config.kv_heads, axis=1)
                x = jnp.concatenate([heads[n] for n in self.kv_sent.ravel()], axis=1)
            if name in ("q", "o"):
                widths = [(0, self.padding * (dim == SERVER_DIMS[name])) for dim in range(3)]
                x = jnp.pad(x, widths)
            return lax.with_sharding_constraint(x, self.params[name].sharding)

        shardings = {name: jax.NamedSharding(self.trainers, spec) for name, spec in specs.items()}
        return jax.jit(lambda tree: _map(narrowed, tree), out_shardings=shardings)

    def _sender(self, send):
        """Return a function from the trainers' arrays to the servers' blocks, joined on dim 0."""
        program = on_each(functools.partial(_map, send), self.everyone, P("x"), P("x"))
        is_server = bool(self.servers.local_devices)

        @functools.cache
        def blanks(shape):
            devices = self.servers.local_devices
            return [jax.device_put(np.zeros(shape, np.uint16), device) for device in devices]

        def joined(blocks, shape, mesh):
            return jax.make_array_from_single_device_arrays(
                (mesh.size * shape[0], *shape[1:]),
                jax.NamedSharding(mesh, P("x")),
                blocks,
                dtype=np.uint16,
            )

        def on_everyone(x):
            shape = x.sharding.shard_shape(x.shape)
            blocks = blanks(shape) if is_server else [s.data for s in x.addressable_shards]
            return joined(blocks, shape, self.everyone)

        def on_servers(x):
            blocks = [s.data for s in x.block_until_ready().addressable_shards]
            return joined(blocks * is_server, x.sharding.shard_shape(x.shape), self.servers)

        return lambda tree: jax.tree.map(on_servers, program(jax.tree.map(on_everyone, tree)))

    def _forward(self, x, shift=0):
        pairs = [(n, self.count + (n + shift) % self.count) for n in range(self.count)]
        return lax.ppermute(x, "x", pairs)

    def _piece(self, name, x, server):
        if (dim := SERVER_DIMS.get(name)) is None:
            return x
        length = x.shape[dim] // self.count
        return lax.dynamic_slice_in_dim(x, server * length, length, dim)

    def _scatter(self, name, x):
        me, dim = lax.axis_index("x"), self.trainer_dims[name]
        pieces = [
            self._forward(self._piece(name, x, (me + shift) % self.count), shift)
            for shift in range(self.count)
        ]
        block = jnp.concatenate([jnp.zeros_like(piece) for piece in pieces], dim)
        for shift, piece in enumerate(pieces):
            start = (me - shift) % self.count * piece.shape[dim]
            block = lax.dynamic_update_slice_in_dim(block, piece, start, dim)
        return block

    def _arrive(self, own_part):
        config = self.config

        def repeated(x):
            heads = x.reshape(-1, config.head_size, config.width)
            return heads[jnp.asarray(self.picks)[lax.axis_index("x")]].reshape(-1, config.width)

        def layer(parts, n):
            q, k, v, gate, up = (parts[name][n] for name in ("q", "k", "v", "gate", "up"))
            return {
                "qkv": jnp.concatenate([q, repeated(k), repeated(v)]),
                "gate_up": jnp.concatenate([gate, up]),
                **{name: parts[name][n] for name in ("o", "down", "attention_norm", "mlp_norm")},
            }

        def served(tree):
            parts = _map(own_part, tree)
            bits = {
                "embedding": parts["embedding"],
                "layers": [layer(parts, n) for n in range(config.layers)],
                "final_norm": parts["final_norm"],
            }
            return jax.tree.map(lambda x: lax.bitcast_convert_type(x, jnp.bfloat16), bits)

        layer_specs = {
            **dict.fromkeys(["qkv", "gate_up"], cut_on(0)),
            **dict.fromkeys(["o", "down"], cut_on(1)),
            **dict.fromkeys(["attention_norm", "mlp_norm"], P()),
        }
        specs = {"embedding": cut_on(0), "layers": [layer_specs] * config.layers, "final_norm": P()}
        program = on_each(served, self.servers, P("x"), specs)

        def arrive(tree):
            if not self.servers.local_devices:
                return None
            weights = jax.block_until_ready(program(tree))
            return weights | {"head": weights["embedding"]}

        return arrive


def _map(function, tree):
    return {name: function(name, x) for name, x in tree.items()}
