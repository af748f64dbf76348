//! The bytes of PyTorch's TCPStore protocol. A request is an op byte and its arguments, with no outer
//! length; integers are little-endian; there is no error reply, so a server refuses by hanging up.

pub const MAX_KEY: usize = 8 << 10;
pub const MAX_VALUE: usize = 8 << 20;
pub const MAX_LIST: usize = 128 << 10;
pub const MAX_REQUEST: usize = 64 << 20;

pub const WAIT_OVER: u8 = 0;
pub const WAIT_CANCELLED: u8 = 1;
const MAGIC: [u8; 4] = 0x3C85_F7CE_u32.to_le_bytes();

#[derive(Debug, PartialEq, Eq)]
pub enum Request<'a> {
    Validate,
    Set(&'a [u8], &'a [u8]),
    CompareSet { key: &'a [u8], expected: &'a [u8], desired: &'a [u8] },
    Get(&'a [u8]),
    Add(&'a [u8], i64),
    Check(Vec<&'a [u8]>),
    Wait(Vec<&'a [u8]>),
    NumKeys,
    Delete(&'a [u8]),
    Append(&'a [u8], &'a [u8]),
    MultiGet(Vec<&'a [u8]>),
    MultiSet(Vec<(&'a [u8], &'a [u8])>),
    CancelWait,
    Ping([u8; 4]),
    QueuePush(&'a [u8], &'a [u8]),
    QueuePop(&'a [u8]),
    QueueLen(&'a [u8]),
    ListKeys,
}

/// Why some bytes are not a request.
#[derive(Debug, PartialEq, Eq)]
pub enum Unparsed {
    /// They may be the start of one that has at least this many.
    Needs(usize),
    Refused(String),
}

fn within(what: &str, size: u64, limit: usize) -> Result<usize, String> {
    if size > limit as u64 {
        return Err(format!("{what} is {size}, and the limit is {limit}"));
    }
    Ok(size as usize)
}

const KEY: (&str, usize) = ("the size of a key", MAX_KEY);
const VALUE: (&str, usize) = ("the size of a value", MAX_VALUE);
const LIST: (&str, usize) = ("the number of keys in a request", MAX_LIST);
const REQUEST: (&str, usize) = ("the size of a request", MAX_REQUEST);

struct Reader<'a> {
    bytes: &'a [u8],
    at: usize,
}

impl<'a> Reader<'a> {
    fn take(&mut self, len: usize) -> Result<&'a [u8], Unparsed> {
        let end = within(REQUEST.0, (self.at + len) as u64, REQUEST.1).map_err(Unparsed::Refused)?;
        let bytes = self.bytes.get(self.at..end).ok_or(Unparsed::Needs(end))?;
        self.at = end;
        Ok(bytes)
    }

    fn array<const N: usize>(&mut self) -> Result<[u8; N], Unparsed> {
        Ok(self.take(N)?.try_into().expect("N bytes were taken"))
    }

    fn size(&mut self, (what, limit): (&str, usize)) -> Result<usize, Unparsed> {
        within(what, u64::from_le_bytes(self.array()?), limit).map_err(Unparsed::Refused)
    }

    fn key(&mut self) -> Result<&'a [u8], Unparsed> {
        self.size(KEY).and_then(|len| self.take(len))
    }

    fn value(&mut self) -> Result<&'a [u8], Unparsed> {
        self.size(VALUE).and_then(|len| self.take(len))
    }

    fn list<T>(&mut self, item: impl Fn(&mut Self) -> Result<T, Unparsed>) -> Result<Vec<T>, Unparsed> {
        (0..self.size(LIST)?).map(|_| item(self)).collect()
    }
}

struct Writer<'a>(&'a mut Vec<u8>);

impl Writer<'_> {
    fn raw(self, bytes: &[u8]) -> Result<Self, String> {
        within(REQUEST.0, (self.0.len() + bytes.len()) as u64, REQUEST.1)?;
        self.0.extend_from_slice(bytes);
        Ok(self)
    }

    fn size(self, (what, limit): (&str, usize), size: usize) -> Result<Self, String> {
        within(what, size as u64, limit)?;
        self.raw(&(size as u64).to_le_bytes())
    }

    fn key(self, key: &[u8]) -> Result<Self, String> {
        self.size(KEY, key.len())?.raw(key)
    }

    fn value(self, value: &[u8]) -> Result<Self, String> {
        self.size(VALUE, value.len())?.raw(value)
    }

    fn keys(self, keys: &[&[u8]]) -> Result<Self, String> {
        keys.iter().try_fold(self.size(LIST, keys.len())?, |out, key| out.key(key))
    }
}

impl<'a> Request<'a> {
    /// The request at the start of `bytes`, and its length.
    pub fn parse(bytes: &'a [u8]) -> Result<(Self, usize), Unparsed> {
        let mut from = Reader { bytes, at: 0 };
        let request = match from.array::<1>()?[0] {
            0 if from.array()? == MAGIC => Self::Validate,
            1 => Self::Set(from.key()?, from.value()?),
            2 => Self::CompareSet { key: from.key()?, expected: from.value()?, desired: from.value()? },
            3 => Self::Get(from.key()?),
            4 => Self::Add(from.key()?, i64::from_le_bytes(from.array()?)),
            5 => Self::Check(from.list(Reader::key)?),
            6 => Self::Wait(from.list(Reader::key)?),
            7 => Self::NumKeys,
            8 => Self::Delete(from.key()?),
            9 => Self::Append(from.key()?, from.value()?),
            10 => Self::MultiGet(from.list(Reader::key)?),
            11 => Self::MultiSet(from.list(|from| Ok((from.key()?, from.value()?)))?),
            12 => Self::CancelWait,
            13 => Self::Ping(from.array()?),
            14 => Self::QueuePush(from.key()?, from.value()?),
            15 => Self::QueuePop(from.key()?),
            16 => Self::QueueLen(from.key()?),
            17 => Self::ListKeys,
            _ => return Err(Unparsed::Refused("not the store's protocol".into())),
        };
        Ok((request, from.at))
    }

    /// Appends the request to `out`, or says which limit it is past.
    pub fn encode(&self, out: &mut Vec<u8>) -> Result<(), String> {
        let to = Writer(out);
        match self {
            Self::Validate => to.raw(&[0])?.raw(&MAGIC),
            Self::Set(key, value) => to.raw(&[1])?.key(key)?.value(value),
            Self::CompareSet { key, expected, desired } => {
                to.raw(&[2])?.key(key)?.value(expected)?.value(desired)
            }
            Self::Get(key) => to.raw(&[3])?.key(key),
            Self::Add(key, delta) => to.raw(&[4])?.key(key)?.raw(&delta.to_le_bytes()),
            Self::Check(keys) => to.raw(&[5])?.keys(keys),
            Self::Wait(keys) => to.raw(&[6])?.keys(keys),
            Self::NumKeys => to.raw(&[7]),
            Self::Delete(key) => to.raw(&[8])?.key(key),
            Self::Append(key, value) => to.raw(&[9])?.key(key)?.value(value),
            Self::MultiGet(keys) => to.raw(&[10])?.keys(keys),
            Self::MultiSet(pairs) => {
                let to = to.raw(&[11])?.size(LIST, pairs.len())?;
                pairs.iter().try_fold(to, |to, (key, value)| to.key(key)?.value(value))
            }
            Self::CancelWait => to.raw(&[12]),
            Self::Ping(nonce) => to.raw(&[13])?.raw(nonce),
            Self::QueuePush(key, value) => to.raw(&[14])?.key(key)?.value(value),
            Self::QueuePop(key) => to.raw(&[15])?.key(key),
            Self::QueueLen(key) => to.raw(&[16])?.key(key),
            Self::ListKeys => to.raw(&[17]),
        }
        .map(drop)
    }
}
