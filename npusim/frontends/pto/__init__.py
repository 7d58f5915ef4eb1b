"""The front end for `.pto` files, the text form of Huawei's virtual tile instruction set."""
