#pragma once

// Private to this folder.
namespace gradwire {

// Asks for BBR on a TCP socket, and on those that it accepts. Linux's usual congestion control
// takes any loss for a full link, and starts slowly again after each pause between rounds.
// If the kernel refuses, the process says so once.
void AskForBbr(int descriptor);

}  // namespace gradwire
