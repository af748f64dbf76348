//! A program that depends on `oxcl` from outside its workspace.

fn main() -> oxcl::Result<()> {
    let comm = oxcl::Communicator::from_env()?;
    let mut values = [comm.rank() as f32 + 1.0; 1000];
    comm.all_reduce(&mut values[..], oxcl::ReduceOp::Sum)?;
    println!("sum {}", values[999]);
    Ok(())
}
