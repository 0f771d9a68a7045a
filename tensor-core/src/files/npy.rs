//! NumPy's format for one array: a header that is a Python literal, then the elements.

use std::io::{Read, Write};

use npyz::{Endianness, NpyHeader, Order, TypeChar};

use super::Reason;
use crate::{DType, HostBuffer, Layout, Shape, Tensor};

const MAGIC: &[u8] = b"\x93NUMPY";

/// NumPy's name for a type, without the byte order.
fn code(dtype: DType) -> Option<String> {
    let kind = match dtype {
        _ if matches!(dtype, DType::BF16 | DType::String) || dtype.is_storage() => return None,
        DType::Bool => 'b',
        _ if dtype.is_float() => 'f',
        _ if dtype.is_signed() => 'i',
        _ => 'u',
    };
    Some(format!("{kind}{}", dtype.bytes()))
}

/// Reads the array that makes up the `length` bytes of `source`.
pub(super) fn read(mut source: impl Read, length: u64) -> Result<Tensor, Reason> {
    let (header, header_length) = read_header(&mut source)?;
    let unsupported = || format!("NumPy's type {} is not supported", header.dtype().descr());
    let npyz::DType::Plain(element) = header.dtype() else { return Err(unsupported().into()) };
    let name = format!("{}{}", element.type_char().to_str(), element.size_field());
    let shape = header.shape().iter().map(|&size| usize::try_from(size)).collect::<Result<Shape, _>>()?;
    // A string is a row of code points.
    let is_text = element.type_char() == TypeChar::UnicodeStr;
    let (dtype, stored) = if is_text {
        (DType::U32, [&shape[..], &[usize::try_from(element.size_field())?]].concat().into())
    } else {
        let known = DType::ARITHMETIC.iter().find(|&&dtype| code(dtype).as_ref() == Some(&name));
        (*known.ok_or_else(unsupported)?, shape.clone())
    };

    let needed = Tensor::bytes_needed(dtype, &stored)?;
    let present = length.saturating_sub(header_length);
    if needed as u64 > present {
        return Err(format!("truncated: {dtype} {shape} needs {needed} bytes, but {present} follow the header").into());
    }
    let mut data = HostBuffer::zeroed(needed)?;
    source.read_exact(&mut data)?;
    if element.endianness() == Endianness::Big {
        for element in data.chunks_exact_mut(dtype.bytes()) {
            element.reverse();
        }
    }
    let mut tensor = Tensor::from_buffer(dtype, stored, data)?;
    if is_text {
        tensor = from_code_points(&tensor, &shape)?;
    }
    if header.order() == Order::C {
        return Ok(tensor);
    }
    let (stored, order): (Vec<usize>, Vec<usize>) = (0..shape.rank()).rev().map(|axis| (shape[axis], axis)).unzip();
    Ok(tensor.select(&Layout::dense(&stored).permute(&order))?)
}

/// The strings whose rows of code points end in zeros.
fn from_code_points(rows: &Tensor, shape: &Shape) -> Result<Tensor, Reason> {
    if rows.is_empty() {
        return Ok(Tensor::zeros(DType::String, shape)?);
    }
    let mut strings = Vec::new();
    for row in rows.values::<u32>()?.chunks(rows.len() / shape.elements()) {
        let text: String = row.iter().map(|&point| char::try_from(point)).collect::<Result<_, _>>()?;
        strings.push(text.trim_end_matches('\0').to_owned());
    }
    Ok(Tensor::from_strings(shape, &strings)?)
}

/// The header and its length in bytes.
fn read_header(source: &mut impl Read) -> Result<(NpyHeader, u64), Reason> {
    let mut bytes = Vec::new();
    let mut more = |count: u64| -> Result<Vec<u8>, Reason> {
        let start = bytes.len();
        let got = source.by_ref().take(count).read_to_end(&mut bytes)?;
        if !bytes.starts_with(&MAGIC[..bytes.len().min(MAGIC.len())]) {
            return Err("not a NumPy array".into());
        }
        if (got as u64) < count { Err("truncated in the header".into()) } else { Ok(bytes[start..].to_vec()) }
    };
    let version = more(8)?[MAGIC.len()];
    let length = more(if version == 1 { 2 } else { 4 })?.iter().rfold(0, |sum, &byte| sum << 8 | u64::from(byte));
    check_literal(&String::from_utf8_lossy(&more(length)?))?;
    let header = NpyHeader::from_reader(&bytes[..]).map_err(|_| "the NumPy header is damaged")?;
    Ok((header, bytes.len() as u64))
}

/// Rejects headers that would overflow the parser's stack or its arithmetic.
fn check_literal(text: &str) -> Result<(), Reason> {
    if text.matches(['{', '[', '(']).count() > 2 {
        return Err("NumPy's structured types are not supported".into());
    }
    let mut numbers = text.split(|c: char| !c.is_ascii_digit()).filter_map(|digits| digits.parse::<u64>().ok());
    match numbers.try_fold(1u64, |product, number| product.checked_mul(number.max(1))) {
        Some(_) => Ok(()),
        None => Err("the size of the array overflows".into()),
    }
}

pub(super) fn write(out: &mut impl Write, tensor: &Tensor) -> Result<(), Reason> {
    let dtype = tensor.dtype();
    let longest = tensor.strings().map(|strings| strings.map(|text| text.chars().count()).fold(1, usize::max));
    let code = match longest {
        Ok(longest) => format!("U{longest}"),
        Err(_) => code(dtype).ok_or_else(|| format!("NumPy has no type {dtype}: use .safetensors"))?,
    };
    let sizes: String = tensor.shape().iter().map(|size| format!("{size}, ")).collect();
    let text = format!("{{'descr': '<{code}', 'fortran_order': False, 'shape': ({sizes}), }}");
    // The data starts on a multiple of 64, after the magic, the version, the length and a newline.
    let width = (text.len() + 11).next_multiple_of(64) - 11;
    out.write_all(&[MAGIC, &[1, 0], &u16::try_from(width + 1)?.to_le_bytes()].concat())?;
    writeln!(out, "{text:width$}")?;
    let Ok(longest) = longest else { return Ok(out.write_all(tensor.bytes())?) };
    for text in tensor.strings()? {
        let mut row: Vec<u32> = text.chars().map(u32::from).collect();
        row.resize(longest, 0);
        out.write_all(bytemuck::cast_slice(&row))?;
    }
    Ok(())
}
