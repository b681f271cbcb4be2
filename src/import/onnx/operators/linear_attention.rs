//! Linear attention: a loop over the tokens, which carries a matrix `[key features, value features]` for each head.

use super::Lowering::Control;
use super::Table;
use super::heads::split_heads;
use crate::Result;
use crate::graph::{DType, Value};
use crate::import::onnx::call::present;
use crate::import::onnx::translate::{Site, Translator};
use crate::import::script::{ABSENT, Item, Register};

pub const OPERATORS: Table = &[("LinearAttention", Control(linear_attention))];

/// The heads of each input. The state has those of the values.
#[derive(Clone, Copy)]
struct Heads {
    queries: usize,
    keys: usize,
    values: usize,
}

impl Heads {
    fn of(site: &Site) -> Result<Self> {
        let queries: usize = present(site.attribute("q_num_heads")?, "q_num_heads")?;
        let keys: usize = present(site.attribute("kv_num_heads")?, "kv_num_heads")?;
        let values = site.attribute("v_num_heads")?.filter(|&heads: &usize| heads > 0).unwrap_or(keys);
        let divides = queries > 0 && keys > 0 && queries.is_multiple_of(keys) && values.is_multiple_of(keys);
        let fits = divides && (queries == keys || values == keys);
        ensure!(fits, InvalidModel, "{queries} query heads, {keys} key heads and {values} value heads do not fit");
        Ok(Self { queries, keys, values })
    }

    fn of_result(self) -> usize {
        self.queries.max(self.values)
    }
}

/// `[batch, tokens, heads * features]` as float32 `[tokens, batch, wanted heads, features]`.
fn by_token(x: &Value, heads: usize, wanted: usize) -> Result<Value> {
    split_heads(&x.convert(DType::F32)?, heads)?.repeat(1, wanted / heads)?.move_axis(2, 0)
}

/// From the keys, the values and, if there is one, the past state.
fn first_state(items: &[Item]) -> Result<Value> {
    let keys = items[0].tensor()?;
    let [_, batch, heads, key_features] = keys.dims()?;
    let shape = [batch, heads, key_features, items[1].tensor()?.size(3)?];
    let Item::Tensor(past) = &items[2] else { return keys.builder().full(DType::F32, &shape, 0) };
    ensure!(past.shape() == shape, InvalidModel, "its state is {past:?}, expected {shape:?}");
    past.convert(DType::F32)
}

/// From the state, a token's key and value and, if the rule has them, its decay and its rate.
fn next_state(items: &[Item]) -> Result<Value> {
    let mut state = items[0].tensor()?.clone();
    let key = items[1].tensor()?.unsqueeze(3)?;
    let mut update = items[2].tensor()?.clone();
    if let Item::Tensor(decay) = &items[3] {
        state = state.mul(decay.exp()?.unsqueeze(3)?)?;
    }
    // The delta rule writes only what the state does not yet recall for this key.
    if let Item::Tensor(rate) = &items[4] {
        update = update.sub(state.mul(&key)?.sum(&[2], false)?)?.mul(rate)?;
    }
    state.add(key.mul(update.unsqueeze(2)?)?)?.broadcast_to(items[0].tensor()?.shape())
}

/// `[batch, query heads * value features]` from a token's queries and the state.
fn read_state(queries: &Value, state: &Value, scale: Option<f64>) -> Result<Value> {
    let [_, heads, features] = queries.dims()?;
    let state_heads = state.size(1)?;
    let grouped = queries.reshape_axes(1..2, &[state_heads, heads / state_heads])?;
    grouped.matmul(state)?.mul(scale.unwrap_or(1.0 / (features as f64).sqrt()))?.merge_axes(1..4)
}

fn linear_attention(translator: &mut Translator, site: &Site) -> Result<Vec<Register>> {
    site.expect_attributes(&["chunk_size", "kv_num_heads", "q_num_heads", "scale", "update_rule", "v_num_heads"])?;
    let heads = Heads::of(site)?;
    let scale = site.attribute("scale")?.filter(|&scale: &f64| scale != 0.0);
    let rule = site.attribute("update_rule")?.unwrap_or("gated_delta");
    let [query, key, value, past, decay, rate] = [0, 1, 2, 3, 4, 5].map(|index| site.input(index));
    let rule_of_inputs =
        [["linear", "delta"], ["gated", "gated_delta"]][usize::from(decay != ABSENT)][usize::from(rate != ABSENT)];
    ensure!(
        rule == rule_of_inputs,
        InvalidModel,
        "its rule is '{rule}', and its inputs are those of '{rule_of_inputs}'"
    );

    let writer = &mut translator.writer;
    let layer = &site.layer;
    let mut split = |input: Register, stated: usize, wanted: usize| {
        writer.compute(layer, &[input], move |_, items| by_token(items[0].tensor()?, stated, wanted))
    };
    let queries = split(query, heads.queries, heads.of_result());
    let keys = split(key, heads.keys, heads.values);
    let values = split(value, heads.values, heads.values);
    let decays = (decay != ABSENT).then(|| split(decay, heads.values, heads.values));
    let rates = (rate != ABSENT).then(|| {
        writer.compute(layer, &[rate], |_, items| {
            let rates = items[0].tensor()?;
            by_token(rates, rates.size(2)?, rates.size(2)?)
        })
    });
    let initial = writer.compute(layer, &[keys, values, past], |_, items| first_state(items));

    let keeps_states = site.node.outputs.get(2).is_some_and(|name| !name.is_empty());
    let scanned: Vec<Register> = [queries, keys, values].into_iter().chain(decays).chain(rates).collect();
    let (open, rows) = writer.begin_scan(layer, &scanned, &[initial], 1 + usize::from(keeps_states));
    let decay_row = decays.map_or(ABSENT, |_| rows[3]);
    let rate_row = rates.map_or(ABSENT, |_| rows[rows.len() - 1]);
    let state =
        writer.compute(layer, &[open.carried[0], rows[1], rows[2], decay_row, rate_row], |_, items| next_state(items));
    let read = writer
        .compute(layer, &[rows[0], state], move |_, items| read_state(items[0].tensor()?, items[1].tensor()?, scale));
    let stacks = writer.end_loop(open, ABSENT, &[state, read, state][..2 + usize::from(keeps_states)])?;

    // A loop without a trip stacks nothing, so the shapes then come from the state.
    let result = writer.compute(layer, &[stacks[1], initial, query], move |builder, items| {
        let [batch, _, _, features] = items[1].tensor()?.dims()?;
        let no_tokens = [0, batch, heads.of_result() * features];
        let stack = items[0].tensor().cloned().or_else(|_| builder.full(DType::F32, &no_tokens, 0))?;
        stack.swap_axes(0, 1)?.convert(items[2].tensor()?.dtype())
    });
    let typed_like = if past == ABSENT { query } else { past };
    let last_state = writer
        .compute(layer, &[stacks[0], typed_like], |_, items| items[0].tensor()?.convert(items[1].tensor()?.dtype()));
    let states = stacks.get(2).map_or(ABSENT, |&stack| {
        writer.compute(layer, &[stack, last_state], |_, items| {
            let last = items[1].tensor()?;
            let stack = items[0].tensor().cloned().or_else(|_| last.unsqueeze(0)?.slice(0, 0..0))?;
            stack.swap_axes(0, 1)?.convert(last.dtype())
        })
    });
    Ok(vec![result, last_state, states])
}
