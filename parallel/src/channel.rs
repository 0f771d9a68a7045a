//! The nodes through which a rank's graph talks to the other ranks.
//!
//! They are chained by a *token*, which is an input of the graph. It keeps them in the same order on all ranks, and carries the
//! call's connection. A node's result is the next token, from which further nodes take the tensors that it has received.

use std::cell::Cell;
use std::ops::Range;
use std::sync::Arc;

use ferrule_runtime::graph::{self, Builder, DType, Node, Op, Operator, Shape, Tensor, Type, Var};
use ferrule_runtime::{Communication, Data, DeviceTensor, Error, Result};

use crate::collective::{Collectives, Endpoint, Subgroup, Traffic, all_reduce_traffic};
use crate::links::RankLinks;

/// What a node does. Ranks are numbered through the whole mesh.
#[derive(Clone)]
pub(crate) enum Collective {
    Exchange {
        /// The position of each operand that is sent, after the token, and its receiver.
        sends: Vec<(usize, usize)>,
        /// The sender of each tensor that is received.
        sources: Vec<usize>,
    },
    /// Adds the operands of these ranks on the host.
    AllReduce { ranks: Range<usize> },
}

impl Collective {
    pub(crate) fn of(node: Node<'_>) -> Option<&Self> {
        if let Op::Custom(operator) = node.op() { operator.kernel() } else { None }
    }

    /// Gives the tensors that it has received.
    fn run(&self, connection: &Connection, operands: &[Data]) -> Result<Vec<Data>> {
        let Connection { world, links, traffic } = connection;
        match self {
            Self::Exchange { sends, sources } => {
                for &(position, receiver) in sends {
                    let operand = &operands[position];
                    traffic.add(1, operand.shape().elements() * operand.dtype().bytes());
                    match links.to(receiver) {
                        Some(link) => world.send_data(receiver, link.send(operand)?),
                        None => world.send(receiver, &operand.to_host()?)?,
                    }
                }
                sources.iter().map(|&sender| world.receive_data(sender)).collect()
            }
            Self::AllReduce { ranks } => {
                let operand = operands[0].to_host()?;
                let (transfers, bytes) = all_reduce_traffic(operand.bytes().len(), ranks.len());
                traffic.add(transfers, bytes);
                let sum = if ranks.len() == world.size() {
                    world.all_reduce(&operand)
                } else {
                    Subgroup { world: &**world, ranks: ranks.clone() }.all_reduce(&operand)
                };
                Ok(vec![sum?.into()])
            }
        }
    }
}

/// A rank's connection to the others during one call.
pub(crate) struct Connection {
    pub(crate) world: Arc<Endpoint>,
    pub(crate) links: RankLinks,
    pub(crate) traffic: Traffic,
}

struct Token {
    connection: Arc<Connection>,
    received: Vec<Data>,
    shape: Shape,
}

impl Token {
    fn of(data: &Data) -> &Self {
        data.downcast().expect("a rank's graph passes on the token that it was given")
    }
}

impl DeviceTensor for Token {
    fn dtype(&self) -> DType {
        DType::Bool
    }

    fn shape(&self) -> &Shape {
        &self.shape
    }

    fn download(&self) -> Result<Tensor> {
        Err(Error::Input("a token has no value".into()))
    }
}

/// A token, which holds what has been `received`.
pub(crate) fn token(connection: &Arc<Connection>, received: Vec<Data>) -> Data {
    Data::Device(Arc::new(Token { connection: connection.clone(), received, shape: Shape::from([0; 0]) }))
}

/// Adds those nodes to the graph of one rank.
pub(crate) struct Channel<'g> {
    rank: usize,
    links: &'g RankLinks,
    token: Cell<Var<'g>>,
}

impl<'g> Channel<'g> {
    /// Declares the token as an input.
    pub(crate) fn new(g: &'g Builder, rank: usize, links: &'g RankLinks) -> graph::Result<Self> {
        Ok(Self { rank, links, token: Cell::new(g.input("token", DType::Bool, [0; 0])?) })
    }

    /// Declares the last token as an output, without which the nodes would count as unused.
    pub(crate) fn finish(&self) -> graph::Result<()> {
        self.token.get().builder().output("last token", self.token.get())
    }

    /// Sends each value to its rank, and then receives a value of each type from its rank.
    pub(crate) fn exchange(
        &self,
        sent: &[(Var<'g>, usize)],
        expected: &[(Type, usize)],
    ) -> graph::Result<Vec<Var<'g>>> {
        if sent.is_empty() && expected.is_empty() {
            return Ok(Vec::new());
        }
        let operands: Vec<_> = sent.iter().map(|&(value, _)| value).collect();
        let sends = sent.iter().map(|&(_, receiver)| receiver).enumerate().collect();
        let sources = expected.iter().map(|&(_, sender)| sender).collect();
        let reads_on_host = sent.iter().any(|&(_, receiver)| self.links.to(receiver).is_none());
        self.push(Collective::Exchange { sends, sources }, &operands, reads_on_host)?;
        expected.iter().enumerate().map(|(position, (ty, _))| self.received(position, ty.clone())).collect()
    }

    /// The value of each of the `ranks`, given this one's and the types of all.
    pub(crate) fn all_gather(&self, ranks: Range<usize>, own: Var<'g>, types: &[Type]) -> graph::Result<Vec<Var<'g>>> {
        let others = || ranks.clone().filter(|&rank| rank != self.rank);
        let sent: Vec<_> = others().map(|rank| (own, rank)).collect();
        let expected: Vec<_> = others().map(|rank| (types[rank - ranks.start].clone(), rank)).collect();
        let mut values = self.exchange(&sent, &expected)?;
        values.insert(self.rank - ranks.start, own);
        Ok(values)
    }

    /// The sum of the values of all `ranks`.
    ///
    /// Two ranks swap their values, and the sum fuses with what follows. For more, that would send too much.
    pub(crate) fn all_reduce(&self, ranks: Range<usize>, own: Var<'g>) -> graph::Result<Var<'g>> {
        if ranks.len() == 2 {
            let both = self.all_gather(ranks, own, &[own.ty(), own.ty()])?;
            return both[0] + both[1];
        }
        self.push(Collective::AllReduce { ranks }, &[own], true)?;
        self.received(0, own.ty())
    }

    fn push(&self, collective: Collective, operands: &[Var<'g>], reads_on_host: bool) -> graph::Result<()> {
        let name = if matches!(collective, Collective::AllReduce { .. }) { "AllReduce" } else { "Exchange" };
        let operator = Operator::new(name, |inputs| Ok(inputs[0].clone())).with_kernel(collective.clone());
        let run = move |inputs: &[Data]| {
            let connection = &Token::of(&inputs[0]).connection;
            Ok(token(connection, collective.run(connection, &inputs[1..])?))
        };
        let communication = if reads_on_host { Communication::on_host(run) } else { Communication::on_device(run) };
        let old = self.token.get();
        self.token.set(old.builder().apply(&operator.with_kernel(communication), &[&[old], operands].concat())?);
        Ok(())
    }

    fn received(&self, position: usize, ty: Type) -> graph::Result<Var<'g>> {
        let take = Communication::on_device(move |inputs| Ok(Token::of(&inputs[0]).received[position].clone()));
        let token = self.token.get();
        token.builder().apply(&Operator::new("Received", move |_| Ok(ty.clone())).with_kernel(take), &[token])
    }
}
