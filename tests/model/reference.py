"""The whole model in float64 NumPy, one row and one token at a time, written from its equations.

It shares nothing with the product but the parsed settings and dropout's hash. It knows no windows of a call, no
repeated tokens and no merged history: state lives in dictionaries, and changes as each token arrives.
"""

import math
from collections import defaultdict

import numpy as np

from dragon_ms.ops.core.dropout import keep_mask, neuron_keys

erf = np.vectorize(math.erf)


def relu(z):
    return np.maximum(z, 0)


def sigmoid(z):
    return 1 / (1 + np.exp(-z))


def log_softmax(z, axis):
    z = z - z.max(axis, keepdims=True)
    return z - np.log(np.exp(z).sum(axis, keepdims=True))


def rms(z):
    return np.sqrt((z**2).mean(-1, keepdims=True))


class Row:
    """One sequence. `memory[layer, view]` maps the names of a layer's state to their values; a missing one is 0."""

    def __init__(self, settings, weights):
        self.s, self.w = settings, {name: np.asarray(value, np.float64) for name, value in weights.items()}
        self.clear()

    def clear(self):
        self.memory, self.tokens = defaultdict(lambda: defaultdict(float)), []

    def read(self, token, position, key=None):
        """The logits after one more token. `key` is its dropout key."""
        s = self.s
        self.t, self.key = position, key
        self.tokens.append(token)
        for step in range(s.rollout_fast_steps_per_slow_step):
            self.is_last_pass = step == s.rollout_fast_steps_per_slow_step - 1
            z = self.norm(self.w["embed"][token])
            z = self.hyper_connected(z) if s.residual_connector == "mhc" else self.stack(z)
        return z @ self.w["lm_head"]

    def applies(self, table, layer):
        return table.enabled and layer >= self.s.n_layer - (table.last_layers or self.s.n_layer)

    def norm(self, z):
        kind, eps, w = self.s.normalization.kind, self.s.normalization.eps, self.w
        if kind == "layer_norm":
            z = (z - z.mean(-1, keepdims=True)) / np.sqrt(z.var(-1, keepdims=True) + eps)
        elif kind == "rms_norm":
            z = z / np.sqrt(rms(z) ** 2 + eps)
        else:
            z = np.tanh(w["norm.alpha"] * z) if kind == "dynamic_tanh" else erf(w["norm.alpha"] * z + w["norm.shift"])
        return z * w.get("norm.gamma", 1) + w.get("norm.beta", 0)

    def dropped(self, values, rate, layer):
        if self.key is None or not rate:
            return values
        keys = neuron_keys(layer, 1, values.size)
        return values * keep_mask(np.array([[self.key]]), keys, rate).reshape(values.shape) / (1 - rate)

    def gates(self, u):
        gating, w = self.s.gating, self.w
        if "gating.gate_weight" not in w:
            return 1, 1
        logits = (u @ w["gating.gate_weight"] + w["gating.gate_bias"]).reshape(self.s.n_head, -1, 1, 1)
        return sigmoid(logits[:, 0]) if gating.forget_gate else 1, sigmoid(logits[:, -1]) if gating.write_gate else 1

    def encoder_input(self, u, layer, state):
        w = self.w
        if "gating.conv_weight" in w:
            window = state["conv_window"] + np.zeros_like(w["gating.conv_weight"])
            state["conv_window"] = np.column_stack([window[:, 1:], u])
            u = (state["conv_window"] * w["gating.conv_weight"]).sum(1)
        return u * w["gating.layer_gain"][layer] + w["gating.layer_bias"][layer] if "gating.layer_gain" in w else u

    def merged(self, outputs):
        """Each layer takes its share of what the later ones leave."""
        weight, bias = (self.w[f"gating.merge_predictions.{name}"][:, 0] for name in ("weight", "bias"))
        shares = np.append(1, sigmoid(np.array(outputs[1:]) @ weight + bias))
        return sum(shares[i] * np.prod(1 - shares[i + 1 :]) * output for i, output in enumerate(outputs))

    def linear_attention(self, x, u, state, position):
        s, (heads, neurons) = self.s, x.shape
        q, slopes = x, 2.0 ** (-np.arange(heads) / heads)
        if s.rotary_embedding != "alibi":
            angle, slopes = 2 * np.pi * (position * self.w["rope_frequencies"][:neurons] % 1), np.zeros(heads)
            if s.rotary_embedding == "rope":
                turned = (x[:, 0::2] + 1j * x[:, 1::2]) * np.exp(1j * angle[0::2])
            else:
                turned = np.log1p(np.exp(x)) * np.exp(1j * angle)
            q = np.stack([turned.real, turned.imag], -1).reshape(heads, -1)
        rho = state["rho"] + np.zeros((*q.shape, len(u)))
        decay, (forget, write) = np.exp(-np.array(s.alibi_slopes or slopes))[:, None, None], self.gates(u)
        state["rho"] = decay * (forget * rho + write * q[..., None] * u)
        return np.einsum("hn,hnd->hd", q, rho)

    def rwkv8(self, x, u, state):
        decay = sigmoid(self.w["rwkv_time_decay"][:, : x.shape[1]])
        rho, nu = state["rho"] + np.zeros((*x.shape, len(u))), state["rho_norm"] + np.zeros(x.shape)
        state["rho"], state["rho_norm"] = decay[..., None] * rho + x[..., None] * u, decay * nu + x
        return np.einsum("hn,hnd->hd", x / (x.sum(1, keepdims=True) + 1e-6) / (nu + 1e-6), rho)

    def block(self, u, layer, state, position):
        s, w, neurons = self.s, self.w, self.s.latent_totals[layer] // self.s.n_head
        targets, recurrence = s.initialization.firing_targets, s.y_neuron_recurrence
        explicit = targets.kind == "explicit_thresholds"
        z = self.encoder_input(u, layer, state)
        x = relu(z @ w["encoder"][..., :neurons] - (targets.x_threshold if explicit else s.relu_threshold))
        if self.applies(recurrence, layer):
            x = x + recurrence.carry_in_scale * state["y_neuron_state"]
        if s.sequence_kernel.memory_system == "linear_attention":
            a = self.linear_attention(x, u, state, position)
        else:
            a = self.rwkv8(x, u, state)
        drive = np.einsum("hd,hdn->hn", self.norm(a), w["encoder_v"][..., :neurons])
        y = self.dropped(x * relu(drive - (targets.y_threshold if explicit else s.relu_threshold)), s.dropout, layer)
        if self.applies(recurrence, layer) and (position + 1) % recurrence.chunk_tokens == 0:
            new = recurrence.state_decay * state["y_neuron_state"] + recurrence.state_update_scale * y
            state["y_neuron_state"] = new / np.maximum(1, rms(new) / (recurrence.state_rms_cap or np.inf))
        return self.norm(u + self.norm(np.einsum("hn,hnd->d", y, w["decoder"][:, :neurons])))

    def window_total(self, state, name, value, size):
        """Adds to the running sum, and gives the window's total if this token closes it."""
        if not self.is_last_pass:
            return None
        state[name] = value + (state[name] if self.t % size else 0)
        return state.pop(name) if (self.t + 1) % size == 0 else None

    def clocked(self, u, layer, state):
        clock = self.s.clocked_slow_memory
        output = u + clock.residual_scale * state["clocked_slow_hidden"]
        if (total := self.window_total(state, "clocked_slow_sum", u, clock.chunk_tokens)) is not None:
            window = self.t // clock.chunk_tokens
            state["clocked_slow_hidden"] = self.block(total / clock.chunk_tokens, layer, state, window)
        return output

    def summarised(self, u, state):
        summary, m = self.s.summary_memory, state["summary_memory_hidden"]
        size, trigger = summary.chunk_tokens, list(summary.write_trigger_token_ids or ())
        if trigger:
            matches = self.window_total(state, "summary_memory_matches", self.tokens[-len(trigger) :] == trigger, size)
        if (total := self.window_total(state, "summary_memory_sum", u, size)) is not None:
            new = summary.state_decay * m + summary.state_update_scale * total / size
            if summary.surprise_gate_threshold and self.t >= size:
                surprise = np.abs(total / size - m).mean()
                excess = relu(summary.surprise_gate_sharpness * (surprise - summary.surprise_gate_threshold))
                new = m + excess / (1 + excess) * (new - m)
            state["summary_memory_hidden"] = m + matches / (matches + 1e-6) * (new - m) if trigger else new
        return u + summary.residual_scale * m

    def layer(self, u, layer, view=0):
        state = self.memory[layer, view]
        if self.applies(self.s.summary_memory, layer):
            u = self.summarised(u, state)
        if self.applies(self.s.clocked_slow_memory, layer):
            return self.clocked(u, layer, state)
        return self.block(u, layer, state, self.t)

    def candidates(self, history):
        if self.s.residual_connector == "attention_residual":
            return history[-(self.s.attention_residual.history_window or len(history)) :]
        table = self.s.block_attention_residual
        size, recent = table.layers_per_block, table.intra_block_history_window or table.layers_per_block
        older = history[:-recent]
        means = [np.mean(older[start : start + size], 0) for start in range(0, len(older), size)]
        if table.summary_mode == "learned_projection":
            means = [mean @ self.w["block_attention_residual.summary_proj"] for mean in means]
        return means[-(table.block_history_window or len(history)) :] + history[-recent:]

    def depth_attention(self, candidates, table, w, layer):
        if len(candidates) == 1:
            return candidates[0]
        count, shape = len(candidates), w("query").shape
        keys, values = ((np.array(candidates) @ w(name)).reshape(count, *shape) for name in ("key_proj", "value_proj"))
        scores = (keys / np.sqrt(rms(keys) ** 2 + 1e-6) * w("query")).sum(-1) / math.sqrt(shape[1])
        shares = np.exp(log_softmax(scores - table.recency_bias * np.arange(count)[::-1, None], 0))
        mixed = (shares[..., None] * values).sum(0).ravel() @ w("out_proj")
        return self.dropped(mixed, table.dropout, self.s.n_layer + layer)

    def stack(self, z):
        name, history, outputs = self.s.residual_connector, [z], []

        def w(key):
            return self.w[f"{name}.{key}"]

        for layer in range(self.s.n_layer):
            if name != "vanilla" and self.applies(table := getattr(self.s, name), layer):
                recalled = self.depth_attention(self.candidates(history), table, w, layer)
                output = self.norm(z + self.layer(z + np.tanh(w("mix_gate")) * (recalled - z), layer))
            else:
                output = self.layer(z, layer)
            z, history, outputs = output, [*history, output - z], [*outputs, output]
        return self.merged(outputs) if "gating.merge_predictions.bias" in self.w else z

    def sinkhorn(self, logits):
        logits = logits / self.s.mhc.mhc_tau
        for _ in range(self.s.mhc.mhc_iters):
            logits = log_softmax(log_softmax(logits, 1), 0)
        return np.exp(logits)

    def hyper_coefficients(self, z):
        w = {name.removeprefix("mhc."): value for name, value in self.w.items()}
        if not self.s.mhc.add_branch_out_to_residual:
            return np.exp(log_softmax(w["h_pre_logits"], 1)), None, None
        if self.s.mhc.coefficient_policy == "static_sinkhorn":
            pre, post = (np.exp(log_softmax(w[name], 1)) for name in ("h_pre_logits", "h_post_logits"))
            return pre, post, self.sinkhorn(w["h_res_logits"])
        f = z.ravel() / max(rms(z.ravel())[0], 1e-6)
        pre, post = (
            sigmoid(w[logits][:1] + sigmoid(w[f"{name}_dynamic_gate"]) * (f @ w[f"{name}_weight"] + w[f"{name}_bias"]))
            for name, logits in (("alpha", "h_pre_logits"), ("beta", "h_post_logits"))
        )
        carry = w["carry_bias"] + sigmoid(w["carry_dynamic_gate"]) * f @ w["carry_weight"]
        return pre, post, self.sinkhorn(carry.reshape(len(z), len(z)))

    def hyper_connected(self, z):
        mhc = self.s.mhc
        for layer in range(self.s.n_layer):
            if not self.applies(mhc, layer):
                z = self.layer(z, layer)
                continue
            if z.ndim == 1:
                z = np.tile(z, (mhc.num_streams, 1)) + self.w.get("mhc.stream_bootstrap_bias", 0)
            pre, post, carry = self.hyper_coefficients(z)
            outputs = np.array([self.layer(u, layer, view) for view, u in enumerate(pre @ z)])
            merged = np.broadcast_to(outputs, z.shape) if carry is None else carry.T @ z + post.T @ outputs
            z = self.norm(self.dropped(merged, mhc.dropout, self.s.n_layer + layer))
        return z.mean(0)


def run(settings, weights, input_ids, positions=None, resets=None, keys=None):
    """The logits [B, T, V], and each row with its final memory."""
    rows, logits = [Row(settings, weights) for _ in input_ids], []
    for b, t in np.ndindex(input_ids.shape):
        if resets is not None and resets[b, t]:
            rows[b].clear()
        position = t if positions is None else int(positions[b, t])
        logits.append(rows[b].read(input_ids[b, t], position, None if keys is None else keys[b, t]))
    return np.reshape(logits, (*input_ids.shape, -1)), rows


def loss(settings, weights, input_ids, labels, *columns):
    """The summed cross-entropy."""
    logits, _ = run(settings, weights, input_ids, *columns)
    return -np.take_along_axis(log_softmax(logits, 2), labels[..., None], 2).sum()
