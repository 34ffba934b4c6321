//! The names and addresses that Liqo's objects give to each end.

/// The name of a node's link in each gateway.
pub fn gateway_link(node: u8) -> String {
    format!("liqo.node{node}")
}

pub fn inner_address(node: u8) -> String {
    format!("10.80.0.{node}")
}

/// A remote cluster.
#[derive(Clone, Copy)]
pub struct Peer {
    pub name: &'static str,
    pub number: u8,
}

impl Peer {
    pub fn namespace(self) -> String {
        format!("liqo-tenant-{}", self.name)
    }

    /// The name of its link on each node.
    pub fn link(self) -> String {
        format!("liqo.{}", self.name)
    }

    pub fn inner_address(self) -> String {
        format!("10.80.1.{}", self.number)
    }

    /// In its remote CIDR. The gateway itself answers there.
    pub fn far_address(self) -> String {
        format!("10.7{}.0.1", self.number)
    }

    pub fn cidr(self) -> String {
        format!("10.7{}.0.0/16", self.number)
    }
}
