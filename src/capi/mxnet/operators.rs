//! Listing the operators, and running one on arrays.

use std::ffi::{c_char, c_int};
use std::sync::OnceLock;

use super::executors::find_arrays;
use super::lending::{ListOut, Texts, lend_handles};
use crate::Result;
use crate::capi::arguments::{self, array, count, null, text, texts};
use crate::capi::arrays::{self, ArrayEntry};
use crate::capi::guard::guard;
use crate::capi::handles::{self, Handle};
use crate::ndarray::operators;

/// An operator's handle is its index and this. As with other handles, the first page is left out.
const FIRST_HANDLE: usize = 1 << 12;

/// The operators as C sees them, for the life of the process.
struct Catalogue {
    handles: Vec<usize>,
    names: Texts,
    arguments: Vec<Texts>,
    /// As many empty texts as any operator has arguments.
    blanks: Texts,
}

fn catalogue() -> &'static Catalogue {
    static CATALOGUE: OnceLock<Catalogue> = OnceLock::new();
    CATALOGUE.get_or_init(|| {
        let most_arguments = operators().iter().map(|operator| operator.arguments.len()).max().unwrap_or(0);
        Catalogue {
            handles: (FIRST_HANDLE..).take(operators().len()).collect(),
            names: Texts::new(operators().iter().map(|operator| operator.name)),
            arguments: operators().iter().map(|operator| Texts::new(&operator.arguments)).collect(),
            blanks: Texts::new(vec![""; most_arguments]),
        }
    })
}

fn index_of(handle: Handle) -> Result<usize> {
    // MXNet's C++ package passes null for a name that is not listed.
    ensure!(!handle.is_null(), Unsupported, "the operator is not one that mxpred runs, and training is not supported");
    let index = handle.addr().checked_sub(FIRST_HANDLE).filter(|&index| index < operators().len());
    index.ok_or_else(|| error!(InvalidHandle, "the operator handle never came from this library"))
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn NNListAllOpNames(out_size: *mut u32, out_array: *mut *const *const c_char) -> c_int {
    // SAFETY: the caller vouches for the pointers.
    guard(|| unsafe { ListOut::new(out_size, out_array) }.map(|out| out.give(catalogue().names.pointers())))
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn MXListAllOpNames(out_size: *mut u32, out_array: *mut *const *const c_char) -> c_int {
    // SAFETY: the arguments are the caller's own.
    unsafe { NNListAllOpNames(out_size, out_array) }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn NNGetOpHandle(op_name: *const c_char, op_out: *mut usize) -> c_int {
    // SAFETY: the caller vouches for the pointers.
    guard(|| unsafe {
        let name = text(op_name, "op_name")?;
        let Some(index) = operators().iter().position(|operator| operator.name == name) else {
            bail!(Unsupported, "{name} is not an operator that mxpred runs, and training is not supported");
        };
        arguments::out(op_out, "op_out")?.write(FIRST_HANDLE + index);
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn MXSymbolListAtomicSymbolCreators(out_size: *mut u32, out_array: *mut *const usize) -> c_int {
    // SAFETY: the caller vouches for the pointers.
    guard(|| unsafe { ListOut::new(out_size, out_array) }.map(|out| out.give(&catalogue().handles)))
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn MXSymbolGetAtomicSymbolInfo(
    creator: Handle,
    name: *mut *const c_char,
    description: *mut *const c_char,
    num_args: *mut u32,
    arg_names: *mut *const *const c_char,
    arg_type_infos: *mut *const *const c_char,
    arg_descriptions: *mut *const *const c_char,
    key_var_num_args: *mut *const c_char,
    return_type: *mut *const c_char,
) -> c_int {
    // SAFETY: the caller vouches for the pointers.
    guard(|| unsafe {
        let Catalogue { names, arguments, blanks, .. } = catalogue();
        // MXNet's C++ package reads the arguments even after a failure.
        ListOut::new(num_args, arg_names)?.give(blanks.pointers());
        let index = index_of(creator)?;
        ListOut::new(num_args, arg_names)?.give(arguments[index].pointers());
        arguments::out(name, "name")?.write(names.pointers()[index]);
        arguments::out(description, "description")?.write(c"".as_ptr());
        arguments::out(arg_type_infos, "arg_type_infos")?.write(blanks.pointers().as_ptr());
        arguments::out(arg_descriptions, "arg_descriptions")?.write(blanks.pointers().as_ptr());
        arguments::out(key_var_num_args, "key_var_num_args")?.write(c"".as_ptr());
        if !return_type.is_null() {
            return_type.write(c"".as_ptr());
        }
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn MXImperativeInvoke(
    creator: Handle,
    num_inputs: c_int,
    inputs: *const Handle,
    num_outputs: *mut c_int,
    outputs: *mut *mut Handle,
    num_params: c_int,
    param_keys: *const *const c_char,
    param_vals: *const *const c_char,
) -> c_int {
    // SAFETY: the caller vouches for the pointers.
    guard(|| unsafe {
        let operator = &operators()[index_of(creator)?];
        let inputs = find_arrays(inputs, count(num_inputs, "num_inputs")?, "inputs")?;
        let num_params = count(num_params, "num_params")?;
        let keys = texts(param_keys, num_params, "param_keys")?;
        let attributes: Vec<_> = keys.into_iter().zip(texts(param_vals, num_params, "param_vals")?).collect();
        let num_outputs = num_outputs.as_mut().ok_or_else(|| null("num_outputs"))?;
        let outputs = outputs.as_mut().ok_or_else(|| null("outputs"))?;

        if outputs.is_null() {
            let results = operator.invoke(&attributes, &inputs, &[])?;
            *num_outputs = results.len() as c_int;
            *outputs = lend_handles(results.into_iter().map(arrays::register).collect());
            return Ok(());
        }
        let given = array(*outputs, count(*num_outputs, "num_outputs")?, "outputs")?;
        ensure!(!given.is_empty(), InvalidArgument, "num_outputs is 0, so *outputs must be null");
        let entries = given.iter().map(|&handle| handles::get::<ArrayEntry>(handle)).collect::<Result<Vec<_>>>()?;
        let targets: Vec<_> = entries.iter().map(|entry| entry.array.get().cloned()).collect();
        for (entry, result) in entries.iter().zip(operator.invoke(&attributes, &inputs, &targets)?) {
            entry.array.get_or_init(|| result);
        }
        Ok(())
    })
}
